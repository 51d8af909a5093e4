local key, on = prefix .. 'subscribed:' .. ARGV[6], ARGV[7]
local refused = refusal(clock())
if refused then return refused end
if on == '' then call('DEL', key) else call('SET', key, 1) end
return record_step()
