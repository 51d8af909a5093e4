local state, value, tag, seen = prefix .. 'state:' .. ARGV[6], ARGV[9], ARGV[10], ARGV[11]
local now = clock()
local refused = refusal(now)
if refused then return refused end
if seen and (call('HGET', state, 'tag') or '') ~= seen then return 0 end
if value == '' then call('DEL', state) else call('HSET', state, 'value', value, 'tag', tag) end
list_thread(now, 'NX')
return record_step()
