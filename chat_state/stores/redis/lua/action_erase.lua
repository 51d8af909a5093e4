local user, batch = ARGV[2], ARGV[3]
local ids = call('SPOP', prefix .. 'actions-of:' .. user, batch)
for _, id in ipairs(ids) do
  local action = prefix .. 'action:' .. id
  local owner = fields(action, 'user')[1]
  if owner == user or not owner then
    drop_action(id)
  else
    call('HSET', action, 'by', '"",""', 'decider', '')
  end
end
return #ids
