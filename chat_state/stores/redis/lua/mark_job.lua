allow_when_full()
call('HSET', prefix .. 'jobs', ARGV[2], text(clock()))
