local conversation, scope, batch = unpack(ARGV, 2, 4)
local index = prefix .. 'entries-in:' .. conversation
local members = call('ZRANGE', index, 0, batch - 1)
for _, member in ipairs(members) do
  call('ZREM', index, member)
  local user, position = string.sub(member, 1, -17), string.sub(member, -16)
  local _, its_own = entry_header(call('HGET', prefix .. 'entries:' .. user, position))
  if (its_own or conversation) == conversation then drop_entry(user, position) end
end
unlist_if_empty('entries', scope, conversation)
return #members
