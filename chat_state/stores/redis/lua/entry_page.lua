-- With no user, it reads everyone's entries in the conversation that is the group.
local user, group, past, newest_first = ARGV[2], ARGV[3], ARGV[4], ARGV[5] ~= ''
local limit, now = tonumber(ARGV[6]), clock()
local oldest = ARGV[7] ~= '' and now - ARGV[7] or 0
local own_turn = ARGV[8]
local newest = tonumber(call('HGET', prefix .. 'turn:' .. own_turn, 'first-start')) or math.huge

-- Each of these gives the next entries: their places in the order, and the entries as packed.
local function of_user(count)
  -- A colon sorts after every digit.
  local command, far_end = 'ZRANGEBYLEX', '(' .. group .. ':'
  if newest_first then command, far_end = 'ZREVRANGEBYLEX', '(' .. group end
  local places = call(command, prefix .. 'entry-order:' .. user, '(' .. group .. past, far_end, 'LIMIT', '0', count)
  for i = 1, #places do places[i] = string.sub(places[i], -16) end
  return places, places[1] and call('HMGET', prefix .. 'entries:' .. user, unpack(places))
end

local function of_everyone(count)
  local from, places, entries = tonumber(past) and '(' .. past or '+inf', {}, {}
  local members = call('ZREVRANGEBYSCORE', prefix .. 'entries-in:' .. group, from, '-inf', 'WITHSCORES', 'LIMIT', '0', count)
  for i = 1, #members / 2 do
    local member = members[2 * i - 1]
    places[i] = members[2 * i]
    entries[i] = call('HGET', prefix .. 'entries:' .. string.sub(member, 1, -17), string.sub(member, -16))
  end
  return places, entries
end

-- Two lines for each entry: its place, and the entry as it is packed. Lua is slow to build strings.
local found, count, find, match = {}, 0, string.find, string.match
repeat
  local places, entries = (user == '' and of_everyone or of_user)(math.min(limit - count, 1000))
  local more = #places > 0
  for i = 1, #places do
    local packed = entries[i] or ''
    local created, expires, turn_at = match(packed, '^(%S+) (%S*) ()', 83)
    past, created = places[i], tonumber(created)
    if created and created <= oldest then
      more = not newest_first
    elseif not created or ((expires == '' or (tonumber(expires) or 0) > now)
      and (created <= newest or find(packed, own_turn, turn_at, true) == turn_at)) then
      count = count + 1
      found[2 * count - 1], found[2 * count] = past, find(packed, '\n', 1, true) and '?' or packed
    end
  end
until count == limit or not more
return lines(found)
