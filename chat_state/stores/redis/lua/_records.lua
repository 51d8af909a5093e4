-- Comes before the scripts for turns, actions and transcripts. They join JSON and never parse it.

-- JSON has no line break in it. With a record to a line, a damaged one spoils no other.
local function lines(records)
  return table.concat(records, '\n')
end

local function one_line(json)
  return string.find(json, '\n', 1, true) and '?' or json
end

-- A hash's fields. A key of another type is none of our making, and would fail every write.
local function fields(key, ...)
  local found = redis.pcall('HMGET', key, ...)
  if found.err then call('DEL', key) end
  return found
end

-- The fields that no script sets, then the others.
local function action_json(id)
  if id == '' then return 'null' end
  local part = fields(prefix .. 'action:' .. id,
    'fixed', 'created', 'expires', 'choice', 'by', 'decided')
  for i = 1, 6 do
    if not part[i] then return 'null' end
  end
  return '[' .. one_line(part[1]) .. ',{"created_at":' .. part[2] .. ',"expires_at":' .. part[3]
    .. ',"choice":' .. part[4] .. ',"by":[' .. part[5] .. '],"decided_at":' .. part[6] .. '}]'
end

-- A channel lists the conversations that have entries, or actions, for as long as they have.
local function list_conversation(kind, scope, id, key)
  call('HSET', prefix .. 'with-' .. kind .. ':' .. scope, id, key)
end

local function unlist_if_empty(kind, scope, id)
  if call('EXISTS', prefix .. kind .. '-in:' .. id) == 0 then
    call('HDEL', prefix .. 'with-' .. kind .. ':' .. scope, id)
  end
end

local function leave_line(line, id)
  call('ZREM', prefix .. 'line:' .. line, id)
  if call('EXISTS', prefix .. 'line:' .. line) == 0 then call('SREM', prefix .. 'lines', line) end
end

local function drop_action(id)
  local scope, conversation = unpack(fields(prefix .. 'action:' .. id, 'scope', 'conversation'))
  if scope and conversation then
    call('SREM', prefix .. 'actions-in:' .. conversation, id)
    unlist_if_empty('actions', scope, conversation)
  end
  for _, user in ipairs(fields(prefix .. 'action:' .. id, 'user', 'decider')) do
    if user and user ~= '' then call('SREM', prefix .. 'actions-of:' .. user, id) end
  end
  call('ZREM', prefix .. 'expiring-actions', id)
  call('DEL', prefix .. 'action:' .. id)
end

-- An entry is "scope conversation created expires turn{json}", under a position of 16 digits.
local function entry_header(packed)
  return string.match(packed or '', '^(%x+) (%x+) (%S+) (%S*) (%x*)()')
end

local function drop_entry(user, position)
  local entries, order = prefix .. 'entries:' .. user, prefix .. 'entry-order:' .. user
  local scope, conversation = entry_header(call('HGET', entries, position))
  call('HDEL', entries, position)
  call('ZREM', order, '*' .. position, (conversation or '') .. position)
  call('ZREM', prefix .. 'entry-ages:' .. (scope or ''), user .. position)
  call('ZREM', prefix .. 'expiring-entries', user .. position)
  if conversation then
    call('ZREM', prefix .. 'entries-in:' .. conversation, user .. position)
    unlist_if_empty('entries', scope, conversation)
  end
  if not call('ZRANGEBYLEX', order, '[*', '(*:', 'LIMIT', 0, 1)[1] then call('DEL', entries, order) end
end

