local conversation, scope, batch = unpack(ARGV, 2, 4)
local ids = call('SPOP', prefix .. 'actions-in:' .. conversation, batch)
for _, id in ipairs(ids) do drop_action(id) end
unlist_if_empty('actions', scope, conversation)
return #ids
