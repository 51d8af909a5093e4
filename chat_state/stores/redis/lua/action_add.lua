local id, fixed, user, ttl = unpack(ARGV, 6, 9)
local now = clock()
if not pass_fence(now) then return -1 end
call('HSET', prefix .. 'action:' .. id, 'fixed', fixed, 'user', user, 'created', text(now),
  'expires', text(now + ttl), 'choice', '""', 'by', '"",""', 'decided', 'null')
call('ZADD', prefix .. 'expiring-actions', text(now + ttl), id)
if user ~= '' then call('SADD', prefix .. 'actions-of:' .. user, id) end
return 1
