local user, batch = ARGV[2], ARGV[3]
local ids = call('SPOP', prefix .. 'actions-of:' .. user, batch)
for _, id in ipairs(ids) do
  local action = prefix .. 'action:' .. id
  if call('HGET', action, 'user') == user then
    drop_action(id)
  else
    call('HSET', action, 'by', '"",""', 'decider', '')
  end
end
return #ids
