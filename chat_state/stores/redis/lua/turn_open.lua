-- For Opening.open. Its fence names the new turn, and the step of the entry that may follow it.
-- It answers "opened" and the head's trail, expiry, time and state, or else with the snapshot.
local id, now = ARGV[2], clock()
local conversation, scope, key, assumed_clock, max_state, needs_subscription = take(6)
local in_the_way = call('EXISTS', prefix .. 'order:' .. conversation, prefix .. 'due:' .. conversation,
  prefix .. 'turn:' .. id, prefix .. 'receipt:' .. id)
if in_the_way > 0 or (needs_subscription ~= '' and call('EXISTS', prefix .. 'subscribed:' .. conversation) == 0) then
  return snapshot(conversation, id, '')
end

local function real(time)
  return time ~= '' and text(time - assumed_clock + now) or ''
end

-- Both records come without their times and their last brace. An idle head leaves two things to keep.
local version, trail, trail_length, expires, head_due, head_record = take(6)
local head = prefix .. 'head:' .. conversation
trail = string.sub(trail .. (string.match(fields(head, 'record')[1] or '', '"trail":"([%x ]*)"') or ''), 1, trail_length)
expires, head_due = text(math.max(real(expires), now + call('PTTL', head) / 1000)), real(head_due)
call('HSET', head, 'version', version, 'record',
  head_record .. ',"trail":"' .. trail .. '","expires_at":' .. expires .. ',"due_at":' .. head_due .. '}')
file_head(conversation, scope, key, 'busy', head_due, '')

local record, times, status, owner, due, position, user, payload = take(8)
record = record .. ',' .. string.gsub(times, '%d[%d.]*', real) .. '}'
save_turn(conversation, scope, id, record, status, owner, real(due), position, '', user, '', payload)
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
