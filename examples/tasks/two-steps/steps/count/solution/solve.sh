#!/bin/bash
count=$(wc -l <answer)
echo "$count" >answer
