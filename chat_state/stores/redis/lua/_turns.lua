-- Comes before the scripts that load and commit turns.

-- Two lines: the turn's id, due time and position, and then its record.
local function turn_lines(id, order)
  if not id or id == '' then return 'null\nnull' end
  local turn = fields(prefix .. 'turn:' .. id, 'record', 'due')
  local position = call('ZSCORE', order, id)
  if not turn[1] and not position then return 'null\nnull' end
  local due = tonumber(turn[2]) and turn[2] or 'null'
  return '["' .. id .. '",' .. due .. ',' .. (position or 'null') .. ']\n' .. one_line(turn[1] or '?')
end

local function snapshot(conversation, turn, action)
  local order = prefix .. 'order:' .. conversation
  local front = call('ZRANGE', order, 0, 0)[1]
  local soonest = call('ZRANGE', prefix .. 'due:' .. conversation, 0, 0)[1]
  local head = fields(prefix .. 'head:' .. conversation, 'version', 'record')
  return lines({
    '[' .. text(clock()) .. ',' .. call('EXISTS', prefix .. 'subscribed:' .. conversation) .. ','
      .. call('EXISTS', prefix .. 'receipt:' .. turn) .. ',' .. cjson.encode(head[1] or '') .. ']',
    one_line(head[2] or '{}'),
    turn_lines(turn, order),
    turn_lines(front, order),
    turn_lines(soonest, order),
    action_json(action),
  })
end

-- A script with many arguments takes them in order. The fence comes before them.
local cursor = 5
local function take(count)
  cursor = cursor + count
  return unpack(ARGV, cursor - count + 1, cursor)
end

local function rank(index, member, score)
  if score == '' then call('ZREM', prefix .. index, member) else call('ZADD', prefix .. index, score, member) end
end

-- What a head says of its conversation, in the head's expiry and the channel's indexes.
local function file_head(conversation, scope, key, is_busy, due, idle_until)
  local head = prefix .. 'head:' .. conversation
  if due == '' then call('PEXPIREAT', head, idle_until) else call('PERSIST', head) end
  call(is_busy ~= '' and 'SADD' or 'SREM', prefix .. 'busy-in:' .. scope, key)
  rank('due-in:' .. scope, key, due)
end

local function file_turn(conversation, scope, id, position, due, expires, failed, users, membership)
  rank('order:' .. conversation, id, position)
  rank('due:' .. conversation, id, due)
  rank('expiring-turns', id, expires)
  call(failed and 'SADD' or 'SREM', prefix .. 'failed:' .. scope, id)
  for _, ref in ipairs(users) do
    if ref and ref ~= '' then call(membership, prefix .. 'turns-of:' .. ref, id) end
  end
end

local function unfile_turn(conversation, scope, id)
  local users = fields(prefix .. 'turn:' .. id, 'user', 'subject')
  file_turn(conversation, scope, id, '', '', '', false, users, 'SREM')
end

local function save_turn(conversation, scope, id, record, status, owner, due, position, expires, user, subject, payload)
  local turn = prefix .. 'turn:' .. id
  if status == 'pending' then unfile_turn(conversation, scope, id) end -- It may replace another user's.
  call('HSET', turn, 'record', record, 'owner', owner, 'due', due,
    'conversation', conversation, 'user', user, 'subject', subject)
  if payload ~= '' then call('HSET', turn, 'payload', payload) end
  if status == 'running' then call('HSETNX', turn, 'first-start', text(clock())) end
  file_turn(conversation, scope, id, position, due, expires, status == 'failed', {user, subject}, 'SADD')
end

