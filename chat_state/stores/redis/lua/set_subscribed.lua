local key, on = prefix .. 'subscribed:' .. ARGV[6], ARGV[9]
local now = clock()
local refused = refusal(now)
if refused then return refused end
if on == '' then call('DEL', key) else call('SET', key, 1) end
list_thread(now, 'NX')
return record_step()
