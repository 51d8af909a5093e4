-- Takes pairs of a hash and a field, and gives each one's value.
local values = {}
for i = 2, #ARGV, 2 do values[i / 2] = fields(prefix .. ARGV[i], ARGV[i + 1])[1] or '' end
return values
