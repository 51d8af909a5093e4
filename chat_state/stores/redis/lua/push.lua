-- Returns the length, negated if the value was refused.
local key, value, cap, evict, ttl = prefix .. ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5], ARGV[6]
if cap and evict == '' then
  local length = call('LLEN', key)
  if length >= cap then return -length end
end
local length = call('RPUSH', key, value)
if cap and length > cap then
  call('LTRIM', key, -cap, -1)
  length = cap
end
if ttl ~= '' then call('PEXPIRE', key, ttl) end
return length
