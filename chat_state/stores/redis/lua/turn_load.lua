return snapshot(ARGV[2], ARGV[3], ARGV[4])
