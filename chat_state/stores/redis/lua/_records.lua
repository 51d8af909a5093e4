-- Comes before the scripts for turns, actions and transcripts. They join JSON and never parse it.

local function turn_json(id)
  if not id or id == '' then return 'null' end
  local turn = call('HMGET', prefix .. 'turn:' .. id, 'record', 'due')
  if not turn[1] then return 'null' end
  return '[' .. turn[1] .. ',' .. (turn[2] ~= '' and turn[2] or 'null') .. ']'
end

local function action_json(id)
  if id == '' then return 'null' end
  local parts = call('HMGET', prefix .. 'action:' .. id,
    'fixed', 'created', 'expires', 'choice', 'by', 'decided')
  return parts[1] and '[' .. table.concat(parts, ',') .. ']' or 'null'
end

local function drop_action(id)
  for _, user in ipairs(call('HMGET', prefix .. 'action:' .. id, 'user', 'decider')) do
    if user and user ~= '' then call('SREM', prefix .. 'actions-of:' .. user, id) end
  end
  call('ZREM', prefix .. 'expiring-actions', id)
  call('DEL', prefix .. 'action:' .. id)
end

-- An entry is "scope conversation created expires json", under a position of 16 digits.
local function entry_header(packed)
  return string.match(packed, '^(%x+) (%x+) (%S+) (%S*) ()')
end

local function drop_entry(user, position)
  local entries, order = prefix .. 'entries:' .. user, prefix .. 'entry-order:' .. user
  local scope, conversation = entry_header(call('HGET', entries, position))
  call('HDEL', entries, position)
  call('ZREM', order, '*' .. position, conversation .. position)
  call('ZREM', prefix .. 'entry-ages:' .. scope, user .. position)
  call('ZREM', prefix .. 'expiring-entries', user .. position)
  if call('EXISTS', order) == 0 then call('DEL', entries) end
end

