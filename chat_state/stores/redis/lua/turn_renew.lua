local now = clock()
if not pass_fence(now) then return -1 end
local turn, due = prefix .. 'turn:' .. ARGV[2], text(now + ARGV[6])
call('HSET', turn, 'due', due)
call('ZADD', prefix .. 'due:' .. call('HGET', turn, 'conversation'), due, ARGV[2])
return 1
