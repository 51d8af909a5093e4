list_thread(clock(), 'GT')
return 1
