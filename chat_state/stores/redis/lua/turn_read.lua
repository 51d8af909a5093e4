-- ARGV[2] is the conversation, if the turns are known to be of one.
local turns = {}
for i = 3, #ARGV do turns[i - 2] = turn_lines(ARGV[i], prefix .. 'order:' .. ARGV[2]) end
return lines(turns)
