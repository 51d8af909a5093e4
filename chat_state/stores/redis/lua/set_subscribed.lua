local key, on = prefix .. 'subscribed:' .. ARGV[6], ARGV[7]
if not pass_fence(clock()) then return -1 end
if on == '' then call('DEL', key) else call('SET', key, 1) end
return 1
