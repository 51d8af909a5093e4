local turns = {}
for i = 2, #ARGV do turns[i - 1] = turn_json(ARGV[i]) end
return '[' .. table.concat(turns, ',') .. ']'
