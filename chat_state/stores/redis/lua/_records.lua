-- Comes before read.lua and write.lua, and after the function that gives a kind's declaration.
-- A record is a hash. Each field of content is a field of the hash, and "record" has all others.
local time, declared, NONE = call('TIME'), {}, {}
local now = time[1] + time[2] / 1e6

local function kind_named(name)
  declared[name] = declared[name] or declaration(name)
  return declared[name]
end

-- Lua and cjson would print a time with 14 digits, and so lose its fraction.
local function exact(number)
  return string.format('%.17g', number)
end

-- A record leaves out its blank fields, so each of these is nil.
local function unless_blank(value)
  if value ~= cjson.null and value ~= '' and value ~= false then return value end
end

-- A value in a condition or a bound. A time on this server's clock comes as {"from_now": seconds}.
local function given(value)
  return type(value) == 'table' and now + value.from_now or unless_blank(value)
end

local function key_of(kind_name, id)
  return prefix .. kind_name .. ':' .. id
end

local function index_key(kind_name, index_name, group)
  return prefix .. 'index:' .. kind_name .. ':' .. index_name .. ':' .. group
end

-- Its fields without content. If there are none to be read, whether that is because of damage.
local function load(key)
  local json = redis.pcall('HGET', key, 'record')
  if not json then return nil, call('EXISTS', key) == 1 end
  local is_json, record = pcall(cjson.decode, json)
  if is_json and string.sub(json, 1, 1) == '{' then return record end
  return nil, true
end

local function is_among(value, list)
  if not list.set then
    list.set = {}
    for _, each in ipairs(list) do list.set[each] = true end
  end
  return list.set[value or ''] == true
end

local function meets(kind_name, key, record, where)
  for _, condition in ipairs(where) do
    local name, test, wanted = unpack(condition)
    local value, holds = record[name], nil
    if value == nil and kind_named(kind_name).content[name] then value = unless_blank(call('HGET', key, name)) end
    if test == 'in' or test == 'not in' then
      holds = is_among(value, wanted) == (test == 'in')
    elseif test == '=' then
      holds = value == given(wanted)
    else
      holds = type(value) == 'number' and (value <= given(wanted)) == (test == '<=')
    end
    if not holds then return false end
  end
  return true
end

