-- With no JSON, it removes the entry.
local user, position, step, json = unpack(ARGV, 6, 9)
local refused = refusal(clock())
if refused then return refused end
local entries = prefix .. 'entries:' .. user
local packed = call('HGET', entries, position)
-- Positions start again once a user's entries are all gone, so this may be another entry by now.
if entry_header(packed) and string.find(packed, step, 1, true) then
  if json == '' then
    drop_entry(user, position)
  else
    local header_end = select(6, entry_header(packed)) - 1
    call('HSET', entries, position, string.sub(packed, 1, header_end) .. json)
  end
end
return record_step()
