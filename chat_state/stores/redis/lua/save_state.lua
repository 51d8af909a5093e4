local state, value, tag, seen = prefix .. 'state:' .. ARGV[6], ARGV[7], ARGV[8], ARGV[9]
local refused = refusal(clock())
if refused then return refused end
if seen and (call('HGET', state, 'tag') or '') ~= seen then return 0 end
if value == '' then call('DEL', state) else call('HSET', state, 'value', value, 'tag', tag) end
return record_step()
