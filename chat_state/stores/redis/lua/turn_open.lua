-- For Opening.open. Its fence names the new turn, and the step of the entry that may follow it.
-- It answers "opened" and the head's trail, expiry, time and state, or else with the snapshot.
local id, now = ARGV[2], clock()
local conversation, scope, key, assumed, max_lag, max_state, needs_subscription = take(7)
local in_the_way = call('EXISTS', prefix .. 'order:' .. conversation, prefix .. 'due:' .. conversation,
  prefix .. 'turn:' .. id, prefix .. 'receipt:' .. id)
if in_the_way > 0 or now < tonumber(assumed) or now > assumed + max_lag
  or (needs_subscription ~= '' and call('EXISTS', prefix .. 'subscribed:' .. conversation) == 0) then
  return snapshot(conversation, id, '')
end

-- Of an idle head only these two matter. The record comes without them, and without its end.
local version, record, trail, trail_length, expires, due = take(6)
local head = prefix .. 'head:' .. conversation
trail = string.sub(trail .. (string.match(fields(head, 'record')[1] or '', '"trail":"([%x ]*)"') or ''), 1, trail_length)
expires = text(math.max(expires, now + call('PTTL', head) / 1000))
call('HSET', head, 'version', version, 'record', record .. ',"trail":"' .. trail .. '","expires_at":' .. expires .. '}')
file_head(conversation, scope, key, 'busy', due, '')
save_turn(conversation, scope)
if ARGV[4] ~= '' then
  append_entry(now, take(7))
  record_step()
end

local size = redis.pcall('HSTRLEN', prefix .. 'state:' .. conversation, 'value')
local state = size == 0 and '-' or ''
if type(size) == 'number' and size > 0 and size <= tonumber(max_state) then
  state = '+' .. call('HGET', prefix .. 'state:' .. conversation, 'value')
end
return lines({'opened', trail, expires, text(now), state})
