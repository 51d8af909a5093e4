local lock, owner, ttl = prefix .. ARGV[2], ARGV[3], ARGV[4]
return call('GET', lock) == owner and call('PEXPIRE', lock, ttl) or 0
