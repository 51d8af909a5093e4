local user, group, past, newest_first = ARGV[2], ARGV[3], ARGV[4], ARGV[5] ~= ''
local limit, now = tonumber(ARGV[6]), clock()
local oldest = ARGV[7] ~= '' and now - ARGV[7] or 0
local own_turn = ARGV[8]
local newest = tonumber(call('HGET', prefix .. 'turn:' .. own_turn, 'first-start')) or math.huge
local entries, order = prefix .. 'entries:' .. user, prefix .. 'entry-order:' .. user
-- A colon sorts after every digit.
local command, far_end = 'ZRANGEBYLEX', '(' .. group .. ':'
if newest_first then command, far_end = 'ZREVRANGEBYLEX', '(' .. group end

local found = {}
repeat
  local members = call(command, order, '(' .. group .. past, far_end, 'LIMIT', 0, limit - #found)
  local more = #members > 0
  for _, member in ipairs(members) do
    past = string.sub(member, -16)
    local packed = call('HGET', entries, past)
    local _, conversation, created, expires, turn, json = entry_header(packed)
    if not tonumber(created) then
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
