from envd.server import serve

serve()
