local conversation, scope, key, id, fixed, user, ttl = unpack(ARGV, 6, 12)
local now = clock()
local refused = refusal(now)
if refused then return refused end
call('HSET', prefix .. 'action:' .. id, 'fixed', fixed, 'user', user, 'created', text(now),
  'expires', text(now + ttl), 'choice', '""', 'by', '"",""', 'decided', 'null',
  'scope', scope, 'conversation', conversation)
call('SADD', prefix .. 'actions-in:' .. conversation, id)
list_conversation('actions', scope, conversation, key)
call('ZADD', prefix .. 'expiring-actions', text(now + ttl), id)
if user ~= '' then call('SADD', prefix .. 'actions-of:' .. user, id) end
return record_step()
