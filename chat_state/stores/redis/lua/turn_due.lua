-- For each channel, the keys of its due conversations, each followed by its time.
local limit, cutoff, found = ARGV[2], text(clock() + ARGV[3]), {}
for i = 4, #ARGV do
  found[i - 3] = call('ZRANGEBYSCORE', prefix .. 'due-in:' .. ARGV[i], '-inf', cutoff, 'WITHSCORES',
    'LIMIT', 0, limit)
end
return found
