local id, fixed, user, ttl = unpack(ARGV, 6, 9)
local now = clock()
local refused = refusal(now)
if refused then return refused end
call('HSET', prefix .. 'action:' .. id, 'fixed', fixed, 'user', user, 'created', text(now),
  'expires', text(now + ttl), 'choice', '""', 'by', '"",""', 'decided', 'null')
call('ZADD', prefix .. 'expiring-actions', text(now + ttl), id)
if user ~= '' then call('SADD', prefix .. 'actions-of:' .. user, id) end
return record_step()
