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

-- Whether a turn's write may go ahead. Its script takes the fence as ARGV[2] to ARGV[5].
local function pass_fence(now)
  if ARGV[2] == '' then return true end
  local turn = prefix .. 'turn:' .. ARGV[2]
  local lease = call('HMGET', turn, 'owner', 'due')
  if lease[1] ~= ARGV[3] or (tonumber(lease[2]) or 0) <= now then return false end
  if ARGV[4] ~= '' then call('HSET', turn, 'step:' .. ARGV[4], ARGV[5]) end
  return true
end

