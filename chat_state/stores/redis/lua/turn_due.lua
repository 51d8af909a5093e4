-- For each channel, the keys of its due conversations, each followed by its time.
local limit, cutoff, found = ARGV[2], text(clock() + ARGV[3]), {}
for i = 4, #ARGV do
  local scope = ARGV[i]
  -- Format 1 listed the conversations that had unfinished turns in this hash, and had no due times.
  local listed = call('HGETALL', prefix .. 'busy:' .. scope)
  for j = 1, #listed, 2 do
    if call('EXISTS', prefix .. 'order:' .. listed[j]) == 1 then
      call('SADD', prefix .. 'busy-in:' .. scope, listed[j + 1])
      call('ZADD', prefix .. 'due-in:' .. scope, 'NX', 0, listed[j + 1])
    end
  end
  if #listed > 0 then call('DEL', prefix .. 'busy:' .. scope) end
  found[i - 3] = call('ZRANGEBYSCORE', prefix .. 'due-in:' .. scope, '-inf', cutoff, 'WITHSCORES',
    'LIMIT', 0, limit)
end
return found
