-- Extends a lock that its owner still holds. With no TTL, it releases it.
local lock, owner, ttl = prefix .. ARGV[2], ARGV[3], ARGV[4]
if call('GET', lock) ~= owner then return 0 end
return ttl == '' and call('DEL', lock) or call('PEXPIRE', lock, ttl)
