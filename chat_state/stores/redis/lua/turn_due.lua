-- For each channel, its due conversations' keys, times and tenants. ARGV[4] has those to leave out.
local limit, cutoff, left_out, found = tonumber(ARGV[2]), text(clock() + ARGV[3]), {}, {}
for tenant in string.gmatch(ARGV[4], '%x+') do left_out[tenant] = true end
-- The server does nothing else meanwhile, so it passes over no more than this.
local page_size, most_passed = math.min(limit, 1000), 50000

for i = 5, #ARGV do
  local heads, offset, page = {}, 0, nil
  repeat
    page = call('ZRANGEBYSCORE', prefix .. 'due-in:' .. ARGV[i], '-inf', cutoff, 'WITHSCORES',
      'LIMIT', offset, page_size)
    local keys = {}
    for at = 1, #page, 2 do keys[#keys + 1] = page[at] end
    for n, tenant in ipairs(keys[1] and fields(prefix .. 'tenants-in:' .. ARGV[i], unpack(keys)) or {}) do
      if not left_out[tenant] then heads[#heads + 1] = {keys[n], page[2 * n], tenant or ''} end
    end
    offset = offset + page_size
  until #keys < page_size or #heads >= limit or offset - #heads >= most_passed
  found[i - 4] = heads
end
return found
