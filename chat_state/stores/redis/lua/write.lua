-- Takes guards and writes as JSON. Gives the number of the guard that refused, or each write's count.
local guards, writes, grows = unpack(cjson.decode(ARGV[2]))

-- cjson writes all that it can write exactly, which is far quicker than a loop over the fields.
local function to_json(record)
  local plain, times = {}, ''
  for name, value in pairs(record) do
    if type(value) == 'number' and (value % 1 ~= 0 or value >= 1e14) then
      times = times .. ',"' .. name .. '":' .. exact(value)
    else
      plain[name] = value
    end
  end
  if not next(plain) then return '{' .. string.sub(times, 2) .. '}' end
  return string.sub(cjson.encode(plain), 1, -2) .. times .. '}'
end

local function group_of(index, record)
  local group
  for _, name in ipairs(index.by) do
    if not record[name] then return nil end
    group = group and group .. ':' .. record[name] or record[name]
  end
  return group or ''
end

-- Its group and its score in an index. It has no score if it is not in it.
local function place_in(index, record)
  local group = record and group_of(index, record)
  if not group then return nil end
  for _, name in ipairs(index.order) do
    if record[name] then return group, record[name] end
  end
  return group, not index.order[1] and 0 or nil
end

local function reindex(kind, id, old, new, was_damaged)
  for name, index in pairs(kind.indexes) do
    local old_group, old_score = place_in(index, old)
    local group, score = place_in(index, new)
    if was_damaged and group then old_group, old_score = group, math.huge end
    local groups = index.lists_groups and prefix .. 'groups:' .. kind.name .. ':' .. name
    if old_score and (old_group ~= group or not score) then
      local key = index_key(kind.name, name, old_group)
      call('ZREM', key, id)
      if groups and call('EXISTS', key) == 0 then call('SREM', groups, old_group) end
    end
    if score and (old_group ~= group or old_score ~= score) then
      call('ZADD', index_key(kind.name, name, group), exact(score), id)
      if groups then call('SADD', groups, group) end
    end
  end
end

local function remove(kind, id, old)
  reindex(kind, id, old, nil)
  for _, name in ipairs(kind.children) do
    local child = kind_named(name)
    local own = index_key(child.name, 'parent', id)
    for _, child_id in ipairs(call('ZRANGE', own, 0, -1)) do remove(child, child_id, (load(key_of(child.name, child_id)))) end
    call('DEL', own)
  end
  return call('DEL', key_of(kind.name, id))
end

local function save(kind, id, old, write, was_damaged)
  local key, record, content = key_of(kind.name, id), {}, {}
  if was_damaged then call('DEL', key) end
  for name, value in pairs(old or NONE) do record[name] = value end
  for name, value in pairs(write.row) do
    if not kind.content[name] then
      record[name] = unless_blank(value)
    elseif value ~= '' then
      content[#content + 1], content[#content + 2] = name, value
    elseif old then
      call('HDEL', key, name)
    end
  end
  for name, seconds in pairs(write.times or NONE) do record[name] = unless_blank(seconds) and now + seconds end
  for _, name in ipairs(write.keeps or NONE) do record[name] = old and old[name] or record[name] end
  for _, name in ipairs(old and write.adds or NONE) do record[name] = record[name] + (old[name] or 0) end
  record.id = nil
  call('HSET', key, 'record', to_json(record), unpack(content))
  reindex(kind, id, old, record, was_damaged)
  if kind.uses_ttl and meets(kind.name, key, record, kind.expires_if) then
    call('PEXPIREAT', key, string.format('%.0f', math.ceil(record.expires_at * 1000)))
  elseif kind.uses_ttl then
    call('PERSIST', key)
  end
end

local make = {}

function make.Put(kind, write)
  local old, was_damaged = load(key_of(kind.name, write.row.id))
  save(kind, write.row.id, old, write, was_damaged)
  return 1
end

function make.Add(kind, write)
  for name, index in pairs(kind.indexes) do
    if index.is_numbered then
      local last = call('ZRANGE', index_key(kind.name, name, group_of(index, write.row)), -1, -1, 'WITHSCORES')[2]
      write.row[index.order[1]] = last and last + 1 or 0
    end
  end
  make.Put(kind, write)
  if write.cap then
    local index = kind.indexes[write.capped]
    local key, oldest = index_key(kind.name, write.capped, group_of(index, write.row)), write.row[index.order[1]] - write.cap
    for _, id in ipairs(call('ZRANGEBYSCORE', key, '-inf', exact(oldest))) do
      remove(kind, id, (load(key_of(kind.name, id))))
      call('ZREM', key, id)
    end
  end
  return 1
end

function make.Patch(kind, write)
  local count = 0
  for _, id in ipairs(write.ids) do
    local old = load(key_of(kind.name, id))
    if old and meets(kind.name, key_of(kind.name, id), old, write.where) then
      save(kind, id, old, write)
      count = count + 1
    end
  end
  return count
end

function make.Delete(kind, write)
  local count = 0
  for _, id in ipairs(write.ids) do
    local old, is_damaged = load(key_of(kind.name, id))
    if is_damaged or (old and meets(kind.name, key_of(kind.name, id), old, write.where)) then count = count + remove(kind, id, old) end
  end
  return count
end

for number, guard in ipairs(guards) do
  local key = key_of(guard.kind, guard.id)
  local record = load(key)
  local holds = guard.where and record and meets(guard.kind, key, record, guard.where)
  if not (holds or not (guard.where or record)) then return number - 1 end
end

-- At maxmemory, Redis refuses only a script's first write, and never a deletion. So new content is
-- refused, while the turns that run can end, and memory can be freed.
if grows then call('SET', prefix .. 'nothing', '') end
call('DEL', prefix .. 'nothing')

local counts = {}
for number, write in ipairs(writes) do counts[number] = make[write.form](kind_named(write.kind), write) end
return '[' .. table.concat(counts, ',') .. ']'
