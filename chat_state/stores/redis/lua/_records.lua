-- Comes before the scripts for turns, actions and transcripts. They join JSON and never parse it.

local function turn_json(id)
  if not id or id == '' then return 'null' end
  local turn = call('HMGET', prefix .. 'turn:' .. id, 'record', 'due')
  if not turn[1] then return 'null' end
  return '[' .. turn[1] .. ',' .. (turn[2] ~= '' and turn[2] or 'null') .. ']'
end

-- The fields that never change, then those that do.
local function action_json(id)
  if id == '' then return 'null' end
  local part = call('HMGET', prefix .. 'action:' .. id,
    'fixed', 'created', 'expires', 'choice', 'by', 'decided')
  if not part[1] then return 'null' end
  return '[[' .. part[1] .. '],{"created_at":' .. part[2] .. ',"expires_at":' .. part[3]
    .. ',"choice":' .. part[4] .. ',"by":[' .. part[5] .. '],"decided_at":' .. part[6] .. '}]'
end

local function drop_action(id)
  for _, user in ipairs(call('HMGET', prefix .. 'action:' .. id, 'user', 'decider')) do
    if user and user ~= '' then call('SREM', prefix .. 'actions-of:' .. user, id) end
  end
  call('ZREM', prefix .. 'expiring-actions', id)
  call('DEL', prefix .. 'action:' .. id)
end

-- An entry is "scope conversation created expires turn{json}", under a position of 16 digits.
local function entry_header(packed)
  return string.match(packed, '^(%x+) (%x+) (%S+) (%S*) (%x*)()')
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

