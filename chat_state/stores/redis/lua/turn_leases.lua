-- Takes a turn, an owner and a length for each lease, and renews those that have a length.
-- Gives the seconds that each has left, which for one that is lost is 0.
allow_when_full()
local now, left = clock(), {}
for i = 2, #ARGV, 3 do
  local turn = prefix .. 'turn:' .. ARGV[i]
  local lease = redis.pcall('HMGET', turn, 'owner', 'due', 'conversation')
  local due = lease[1] == ARGV[i + 1] and tonumber(lease[2]) or 0
  if due > now and ARGV[i + 2] ~= '' then
    due = now + ARGV[i + 2]
    call('HSET', turn, 'due', text(due))
    call('ZADD', prefix .. 'due:' .. lease[3], text(due), ARGV[i])
  end
  left[#left + 1] = text(math.max(0, due - now))
end
return '[' .. table.concat(left, ',') .. ']'
