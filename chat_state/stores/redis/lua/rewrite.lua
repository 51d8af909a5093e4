-- Replaces a value, or the item at an index of a list, if it is unchanged.
local key, index, old, new = prefix .. ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local now = index == '' and call('GET', key) or index ~= '' and call('LRANGE', key, index, index)[1]
if now ~= old then return 0 end
if index == '' then call('SET', key, new, 'KEEPTTL') else call('LSET', key, index, new) end
return 1
