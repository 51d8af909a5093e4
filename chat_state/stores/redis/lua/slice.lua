-- One string is much quicker for the client to read than a reply of many.
return table.concat(call('LRANGE', prefix .. ARGV[2], ARGV[3], ARGV[4]), ',')
