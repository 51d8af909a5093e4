local conversation, scope, key, user, body, ttl, cap = unpack(ARGV, 6, 12)
local now = clock()
local refused = refusal(now)
if refused then return refused end
local entries, order = prefix .. 'entries:' .. user, prefix .. 'entry-order:' .. user
local number = call('HINCRBY', entries, 'last', 1)
local position = string.format('%016d', number)
local created, expires = text(now), ttl ~= '' and text(now + ttl) or ''
call('HSET', entries, position, table.concat({scope, conversation, created, expires, body}, ' '))
-- With equal scores the set sorts by name: "*" leads the user's whole history, an id one part of it.
call('ZADD', order, 0, '*' .. position, 0, conversation .. position)
local group = prefix .. 'entries-in:' .. conversation
local newest = call('ZRANGE', group, -1, -1, 'WITHSCORES')[2]
call('ZADD', group, (newest or 0) + 1, user .. position)
if not newest then list_conversation('entries', scope, conversation, key) end
call('ZADD', prefix .. 'entry-ages:' .. scope, created, user .. position)
if ttl ~= '' then call('ZADD', prefix .. 'expiring-entries', expires, user .. position) end
if cap ~= '' and number > tonumber(cap) then
  for _, member in ipairs(call('ZRANGEBYLEX', order, '[*', string.format('[*%016d', number - cap))) do
    drop_entry(user, string.sub(member, 2))
  end
end
return record_step()
