local actions = {}
for i = 2, #ARGV do actions[i - 1] = action_json(ARGV[i]) end
return lines(actions)
