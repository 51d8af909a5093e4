-- Takes the next arguments. The fence comes before them.
local cursor = 5
local function take(count)
  cursor = cursor + count
  return unpack(ARGV, cursor - count + 1, cursor)
end

local function rank(index, member, score)
  if score == '' then call('ZREM', prefix .. index, member) else call('ZADD', prefix .. index, score, member) end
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

local function move_to_line(id, line, arrival)
  local before = fields(prefix .. 'turn:' .. id, 'line')[1]
  if before and before ~= '' then leave_line(before, id) end
  if line ~= '' then
    call('ZADD', prefix .. 'line:' .. line, arrival, id)
    call('SADD', prefix .. 'lines', line)
  end
end

local function unfile_turn(conversation, scope, id)
  local users = fields(prefix .. 'turn:' .. id, 'user', 'subject')
  file_turn(conversation, scope, id, '', '', '', false, users, 'SREM')
end

local function save_turn(conversation, scope, id, record, status, owner, due, position, expires, user, subject,
    line, arrival, payload)
  local turn = prefix .. 'turn:' .. id
  -- With a new payload it may have other users.
  if payload ~= '' and call('EXISTS', turn) == 1 then unfile_turn(conversation, scope, id) end
  move_to_line(id, line, arrival)
  call('HSET', turn, 'record', record, 'owner', owner, 'due', due, 'line', line,
    'conversation', conversation, 'user', user, 'subject', subject)
  if payload ~= '' then call('HSET', turn, 'payload', payload) end
  if status == 'running' then call('HSETNX', turn, 'first-start', text(clock())) end
  file_turn(conversation, scope, id, position, due, expires, status == 'failed', {user, subject}, 'SADD')
end

-- After the fence and the head come three lists, each led by its length: removed turns, saved turns and actions.
local conversation, scope, key, seen, adds = take(5)
local version, head_record, is_busy, head_due, idle_until, tenant = take(6)
local head = prefix .. 'head:' .. conversation
if (call('HGET', head, 'version') or '') ~= seen then return 0 end
local refused = ARGV[2] ~= '' and refusal(clock())
if refused then return refused end
if adds == '' then allow_when_full() end
call('HSET', head, 'version', version, 'record', head_record)
if head_due == '' then call('PEXPIREAT', head, idle_until) else call('PERSIST', head) end
call(is_busy ~= '' and 'SADD' or 'SREM', prefix .. 'busy-in:' .. scope, key)
rank('due-in:' .. scope, key, head_due)
local tenants = prefix .. 'tenants-in:' .. scope
if head_due == '' then call('HDEL', tenants, key) else call('HSET', tenants, key, tenant) end

for _ = 1, take(1) do
  local id, duplicate_until = take(2)
  unfile_turn(conversation, scope, id)
  move_to_line(id, '')
  call('DEL', prefix .. 'turn:' .. id)
  if duplicate_until ~= '' then call('SET', prefix .. 'receipt:' .. id, 1, 'PXAT', duplicate_until) end
end

for _ = 1, take(1) do save_turn(conversation, scope, take(12)) end

for _ = 1, take(1) do
  local id, fixed, expires, choice, by, decided, decider = take(7)
  local action = prefix .. 'action:' .. id
  if call('EXISTS', action) == 1 then
    call('HSET', action, 'fixed', fixed, 'expires', expires, 'choice', choice, 'by', by,
      'decided', decided, 'decider', decider)
    rank('expiring-actions', id, expires)
    if decider ~= '' then call('SADD', prefix .. 'actions-of:' .. decider, id) end
  end
end
return record_step()
