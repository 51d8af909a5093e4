-- With no user, it reads everyone's entries in the conversation that is the group.
local user, group, past, newest_first = ARGV[2], ARGV[3], ARGV[4], ARGV[5] ~= ''
local limit, now = tonumber(ARGV[6]), clock()
local oldest = ARGV[7] ~= '' and now - ARGV[7] or 0
local own_turn = ARGV[8]
local newest = tonumber(call('HGET', prefix .. 'turn:' .. own_turn, 'first-start')) or math.huge

-- Each of these gives the next entries, as pairs of a place in the order and a packed entry.
local function of_user(count)
  -- A colon sorts after every digit.
  local command, far_end = 'ZRANGEBYLEX', '(' .. group .. ':'
  if newest_first then command, far_end = 'ZREVRANGEBYLEX', '(' .. group end
  local found = call(command, prefix .. 'entry-order:' .. user, '(' .. group .. past, far_end, 'LIMIT', 0, count)
  for i, member in ipairs(found) do
    local position = string.sub(member, -16)
    found[i] = {position, call('HGET', prefix .. 'entries:' .. user, position)}
  end
  return found
end

local function of_everyone(count)
  local from, found = tonumber(past) and '(' .. past or '+inf', {}
  local members = call('ZREVRANGEBYSCORE', prefix .. 'entries-in:' .. group, from, '-inf', 'WITHSCORES', 'LIMIT', 0, count)
  for i = 1, #members, 2 do
    local entries = prefix .. 'entries:' .. string.sub(members[i], 1, -17)
    found[#found + 1] = {members[i + 1], call('HGET', entries, string.sub(members[i], -16))}
  end
  return found
end

local found = {}
repeat
  local batch = (user == '' and of_everyone or of_user)(limit - #found)
  local more = #batch > 0
  for _, pair in ipairs(batch) do
    local packed
    past, packed = unpack(pair)
    local _, conversation, created, expires, turn, json = entry_header(packed)
    if not tonumber(created) or (group ~= '*' and conversation ~= group) then
      found[#found + 1] = '?'
    elseif tonumber(created) <= oldest then
      more = not newest_first
    elseif (expires == '' or (tonumber(expires) or 0) > now)
      and (tonumber(created) <= newest or turn == own_turn) then
      found[#found + 1] = '["' .. conversation .. '","' .. turn .. '",' .. created .. ','
        .. string.match(past, '[1-9]%d*') .. ',' .. one_line(string.sub(packed, json)) .. ']'
    end
  end
until #found == limit or not more
return lines(found)
