# A Python that needs nothing of the image that it runs in: its own loader, libraries and compiled modules.
cd /.keyless/runtime
python=$(readlink -f /usr/bin/python3)
library=lib/$(basename "$python")
mkdir -p bin "$library/lib-dynload"
mv keyless_guest "$library"
cp "$python" bin/guest
(cd "/usr/$library" && cp -rL ./*.py asyncio collections concurrent ctypes encodings importlib json logging re "$OLDPWD/$library")
for name in asyncio contextvars ctypes json posixsubprocess queue typing resource termios; do
    find "/usr/$library/lib-dynload" \( -name "_$name.*" -o -name "$name.*" \) -exec cp {} "$library/lib-dynload" \;
done
rm "$library/ssl.py"
python3 -m compileall -q -b "$library"
find "$library" \( -name '*.py' -o -name __pycache__ \) -prune -exec rm -r {} +
ldd bin/guest "$library"/lib-dynload/* | awk '$2 == "=>" { print $3 }' | sort -u | xargs cp -L -t lib
cp -L "$(ldd bin/guest | awk '$1 ~ /^\// { print $1 }')" keyless
chmod -R a+rX /.keyless
./keyless --library-path lib bin/guest -I -S -c 'import keyless_guest.main'
