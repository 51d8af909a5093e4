-- Takes queries as JSON. Gives the clock, the number of damaged records, and for each query a count
-- and that many rows. A row is its id, its score, its record and its content. A NUL, which nothing
-- that is stored has, stands between all these. With ARGV[3], each record is checked.
local is_careful, damaged = ARGV[3] ~= '', 0
local reply, size = {exact(now), 0}, 2
local ONLY_ID = {'{}'}

-- The server does nothing else meanwhile, so a range passes over no more records than this.
local MOST_PASSED = 50000

-- true if it has been added to the reply, nil if it is not wanted, and false if it is not there.
local function add_row(query, id, score)
  local key = key_of(query.kind, id)
  if query.where or (is_careful and not query.only_ids) then
    local record, is_damaged = load(key)
    if record and not meets(query.kind, key, record, query.where or NONE) then return nil end
    if not (record or is_damaged) then return false end
    if is_damaged and not query.only_ids then  -- Whoever asks for ids alone can still delete it.
      damaged = damaged + 1
      return nil
    end
  end
  local fields = query.only_ids and ONLY_ID or redis.pcall('HMGET', key, 'record', unpack(query.content))
  if (query.only_ids or not fields[1]) and call('EXISTS', key) == 0 then return false end
  reply[size + 1], reply[size + 2] = id, score
  for at = 1, #query.content + 1 do
    local value = fields[at] or ''
    reply[size + 2 + at] = is_careful and string.gsub(value, '%z', '?') or value
  end
  size = #reply
  return true
end

local function get(query)
  local found = 0
  for _, id in ipairs(query.ids) do
    if add_row(query, id, '0') then found = found + 1 end
  end
  return found
end

-- How many members come before a cursor, or up to and with it. Equal scores are ordered by id.
local function rank_of(index, score, id, inclusive)
  local low, high = call('ZCOUNT', index, '-inf', '(' .. exact(score)), call('ZCOUNT', index, '-inf', exact(score))
  while low < high do
    local middle = math.floor((low + high) / 2)
    local member = call('ZRANGE', index, middle, middle)[1]
    if member < id or (inclusive and member == id) then low = middle + 1 else high = middle end
  end
  return low
end

local function range(query)
  local index, down, found, gone = index_key(query.kind, query.index, query.group), query.descending, 0, {}
  local start, stop, after = given(query.start), given(query.stop), query.after
  -- The ranks that are left to read are those from low up to, and without, high.
  local low = start and call('ZCOUNT', index, '-inf', '(' .. exact(start)) or 0
  local high = stop and call('ZCOUNT', index, '-inf', exact(stop)) or call('ZCARD', index)
  if after and down then high = math.min(high, rank_of(index, after[1], after[2], false)) end
  if after and not down then low = math.max(low, rank_of(index, after[1], after[2], true)) end
  local passed = 0
  while low < high and found < query.limit and (query.is_whole or passed < MOST_PASSED) do
    local length = math.min(high - low, query.limit - found + passed, 1000)
    local from = down and high - length or low
    local members = call('ZRANGE', index, from, from + length - 1, 'WITHSCORES')
    for at = 1, length do
      if found == query.limit then break end
      local place = 2 * (down and length + 1 - at or at)
      local is_added = add_row(query, members[place - 1], members[place])
      if is_added then found = found + 1 else passed = passed + 1 end
      if is_added == false then gone[#gone + 1] = members[place - 1] end
    end
    if down then high = high - length else low = low + length end
  end
  -- A record that was lost, or deleted while it was damaged, could not be taken out of its indexes.
  for _, id in ipairs(gone) do call('ZREM', index, id) end
  damaged = damaged + #gone
  return found
end

local function count(query)
  return call('ZCARD', index_key(query.kind, query.index, query.group))
end

for _, query in ipairs(cjson.decode(ARGV[2])) do
  local at, answer = size + 1, query.ids and get or query.limit and range or count
  reply[at], size, query.content = 0, at, query.content or NONE
  reply[at] = answer(query)
end
reply[2] = damaged
return table.concat(reply, '\0')
