local now = clock()
local refused = refusal(now)
if refused then return refused end
allow_when_full()
local turn, due = prefix .. 'turn:' .. ARGV[2], text(now + ARGV[6])
call('HSET', turn, 'due', due)
call('ZADD', prefix .. 'due:' .. call('HGET', turn, 'conversation'), due, ARGV[2])
return record_step()
