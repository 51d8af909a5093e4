-- For a dry run: how many in this stretch of a channel's oldest entries have not expired too.
local count, now = 0, clock()
for _, member in ipairs(call('ZRANGE', prefix .. ARGV[2], ARGV[3], ARGV[4])) do
  local expires = call('ZSCORE', prefix .. 'expiring-entries', member)
  if not expires or tonumber(expires) > now then count = count + 1 end
end
return count
