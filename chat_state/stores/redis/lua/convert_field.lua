-- Replaces a field if it is unchanged. Then runs the commands that follow, each led by its length.
local key, field, old, new = prefix .. ARGV[2], ARGV[3], ARGV[4], ARGV[5]
if call('HGET', key, field) ~= old then return 0 end
call('HSET', key, field, new)
local at = 6
while ARGV[at] do
  call(ARGV[at + 1], prefix .. ARGV[at + 2], unpack(ARGV, at + 3, at + ARGV[at]))
  at = at + ARGV[at] + 1
end
return 1
