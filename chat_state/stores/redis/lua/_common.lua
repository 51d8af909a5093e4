-- Comes before every script. ARGV[1] is the key prefix, and '' stands for "none".
local prefix = ARGV[1]
local call = redis.call

-- Lua would print a time with 14 digits, and so lose its fraction.
local function text(seconds)
  return string.format('%.6f', seconds)
end

local function clock()
  local time = call('TIME')
  return time[1] + time[2] / 1e6
end

-- Why a turn's write may not go ahead, if it may not: -1 for a lost lease, and -2 for a step that
-- is recorded already. The script takes the fence as ARGV[2] to ARGV[5].
local function refusal(now)
  if ARGV[2] == '' then return nil end
  local turn = prefix .. 'turn:' .. ARGV[2]
  local lease = call('HMGET', turn, 'owner', 'due')
  if lease[1] ~= ARGV[3] or (tonumber(lease[2]) or 0) <= now then return -1 end
  if ARGV[4] ~= '' and call('HEXISTS', turn, 'step:' .. ARGV[4]) == 1 then return -2 end
end

-- Ends a turn's write that went ahead.
local function record_step()
  if ARGV[4] ~= '' then call('HSET', prefix .. 'turn:' .. ARGV[2], 'step:' .. ARGV[4], ARGV[5]) end
  return 1
end

-- At maxmemory, Redis lets a script that has begun to write go on. This is for scripts that add
-- next to nothing, and without which no memory could be freed.
local function allow_when_full()
  call('DEL', prefix .. 'nothing')
end

-- Lists a conversation for as long as it has a state or a subscription. ARGV[6] to ARGV[8] name it.
local function list_thread(now, how)
  local id, scope, key = unpack(ARGV, 6, 8)
  if call('EXISTS', prefix .. 'state:' .. id, prefix .. 'subscribed:' .. id) == 0 then
    return call('ZREM', prefix .. 'threads-in:' .. scope, key)
  end
  call('ZADD', prefix .. 'threads-in:' .. scope, how, text(now), key)
end

