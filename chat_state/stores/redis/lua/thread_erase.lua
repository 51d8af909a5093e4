-- Gives 2 for a state and 1 for a subscription, added up.
local id, scope, key, idle_for = unpack(ARGV, 6, 9)
local now = clock()
local touched = tonumber(call('ZSCORE', prefix .. 'threads-in:' .. scope, key)) or 0
if tonumber(idle_for) > 0 and touched > now - idle_for then return 0 end
local erased = 2 * call('DEL', prefix .. 'state:' .. id) + call('DEL', prefix .. 'subscribed:' .. id)
list_thread(now, 'NX')
return erased
