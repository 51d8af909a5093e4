for i = 3, #ARGV do leave_line(ARGV[2], ARGV[i]) end
return 1
