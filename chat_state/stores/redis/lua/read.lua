-- Takes queries as JSON. Gives the clock, the number of damaged records, and each query's rows.
-- A row is its id, its score, its record and a list of its content. With ARGV[3], each record is checked.
local is_careful, damaged = ARGV[3] ~= '', 0
-- The server does nothing else meanwhile, so a range passes over no more records than this.
local MOST_PASSED = 50000

-- nil if it is not wanted, and false if it is not there.
local function row_of(query, kind, id, score)
  local key = key_of(kind, id)
  if query.where[1] or (is_careful and not query.only_ids) then
    local record, is_damaged = load(key)
    if record and not meets(kind, key, record, query.where) then return nil end
    if not (record or is_damaged) then return false end
    if is_damaged and not query.only_ids then  -- Whoever asks for ids alone can still delete it.
      damaged = damaged + 1
      return nil
    end
  end
  if query.only_ids then return call('EXISTS', key) == 1 and '["' .. id .. '",' .. score .. ',{},[]]' end
  local fields = redis.pcall('HMGET', key, 'record', unpack(query.content))
  local json = table.remove(fields, 1)
  if not json and call('EXISTS', key) == 0 then return false end
  return '["' .. id .. '",' .. score .. ',' .. (json or '?') .. ',' .. (#fields > 0 and cjson.encode(fields) or '[]') .. ']'
end

local function get(query, kind)
  local rows = {}
  for _, id in ipairs(query.ids) do rows[#rows + 1] = row_of(query, kind, id, 0) or nil end
  return rows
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

local function range(query, kind)
  local index, down, rows, gone = index_key(kind, query.index, query.group), query.descending, {}, {}
  local start, stop, after = given(query.start), given(query.stop), unless_blank(query.after)
  -- The ranks that are left to read are those from low up to, and without, high.
  local low = start and call('ZCOUNT', index, '-inf', '(' .. exact(start)) or 0
  local high = stop and call('ZCOUNT', index, '-inf', exact(stop)) or call('ZCARD', index)
  if after and down then high = math.min(high, rank_of(index, after[1], after[2], false)) end
  if after and not down then low = math.max(low, rank_of(index, after[1], after[2], true)) end
  local passed = 0
  while low < high and #rows < query.limit and (query.is_whole or passed < MOST_PASSED) do
    local size = math.min(high - low, query.limit - #rows + passed, 1000)
    local from = down and high - size or low
    local members = call('ZRANGE', index, from, from + size - 1, 'WITHSCORES')
    for at = 1, size do
      if #rows == query.limit then break end
      local place = 2 * (down and size + 1 - at or at)
      local row = row_of(query, kind, members[place - 1], members[place])
      if row then rows[#rows + 1] = row else passed = passed + 1 end
      if row == false then gone[#gone + 1] = members[place - 1] end
    end
    if down then high = high - size else low = low + size end
  end
  -- A record that was lost, or deleted while it was damaged, could not be taken out of its indexes.
  for _, id in ipairs(gone) do call('ZREM', index, id) end
  damaged = damaged + #gone
  return rows
end

local function count(query, kind)
  return {call('ZCARD', index_key(kind, query.index, query.group))}
end

local answers = {}
for number, query in ipairs(cjson.decode(ARGV[2])) do
  local answer = query.ids and get or query.limit and range or count
  answers[number] = '[' .. table.concat(answer(query, kind_named(query.kind)), ',') .. ']'
end
return '[' .. exact(now) .. ',' .. damaged .. ',[' .. table.concat(answers, ',') .. ']]'
