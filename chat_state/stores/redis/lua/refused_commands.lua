-- Takes commands, each with its number of arguments, and gives those that the user may not run.
local key, refused = prefix .. 'nothing', {}
for i = 2, #ARGV, 2 do
  local reply = redis.pcall(ARGV[i], unpack({key, 0, 0}, 1, ARGV[i + 1]))
  local said = type(reply) == 'table' and reply.err or ''
  if string.find(said, 'ACL') or string.find(said, 'user executing') then refused[#refused + 1] = ARGV[i] end
end
redis.pcall('DEL', key)
return table.concat(refused, ' ')
