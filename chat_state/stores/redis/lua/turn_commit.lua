local conversation, scope, name, seen, version, head_record, idle_until = unpack(ARGV, 2, 8)
local removed, receipt_until = unpack(ARGV, 9, 10)
local saved, record, owner, due, position, expires, user, subject, payload = unpack(ARGV, 11, 19)
local action, action_expires, choice, by, decided, decider = unpack(ARGV, 20, 25)

local head = prefix .. 'head:' .. conversation
if (call('HGET', head, 'version') or '') ~= seen then return 0 end
call('HSET', head, 'version', version, 'record', head_record)
if idle_until == '' then
  call('PERSIST', head)
  call('HSET', prefix .. 'busy:' .. scope, conversation, name)
else
  call('PEXPIREAT', head, idle_until)
  call('HDEL', prefix .. 'busy:' .. scope, conversation)
end

local function rank(index, id, score)
  if score == '' then call('ZREM', prefix .. index, id) else call('ZADD', prefix .. index, score, id) end
end

local function file(id, position, due, expires, failed, users, membership)
  rank('order:' .. conversation, id, position)
  rank('due:' .. conversation, id, due)
  rank('expiring-turns', id, expires)
  call(failed and 'SADD' or 'SREM', prefix .. 'failed:' .. scope, id)
  for _, ref in ipairs(users) do
    if ref and ref ~= '' then call(membership, prefix .. 'turns-of:' .. ref, id) end
  end
end

if removed ~= '' then
  local turn = prefix .. 'turn:' .. removed
  file(removed, '', '', '', false, call('HMGET', turn, 'user', 'subject'), 'SREM')
  call('DEL', turn)
  if receipt_until ~= '' then call('SET', prefix .. 'receipt:' .. removed, 1, 'PXAT', receipt_until) end
end

if saved ~= '' then
  local turn = prefix .. 'turn:' .. saved
  call('HSET', turn, 'record', record, 'owner', owner, 'due', due,
    'conversation', conversation, 'user', user, 'subject', subject)
  if payload ~= '' then call('HSET', turn, 'payload', payload) end
  file(saved, position, due, expires, position == '', {user, subject}, 'SADD')
end

if action and call('EXISTS', prefix .. 'action:' .. action) == 1 then
  call('HSET', prefix .. 'action:' .. action, 'expires', action_expires,
    'choice', choice, 'by', by, 'decided', decided, 'decider', decider)
  rank('expiring-actions', action, action_expires)
  if decider ~= '' then call('SADD', prefix .. 'actions-of:' .. decider, action) end
end
return 1
