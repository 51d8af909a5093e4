local lock, owner = prefix .. ARGV[2], ARGV[3]
return call('GET', lock) == owner and call('DEL', lock) or 0
